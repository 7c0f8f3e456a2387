"""The errors that are the user's to mend."""


class PatchmillError(Exception):
    """Bad input or settings. The message names the cause and the remedy; the command line exits with 2."""


class NoPatchesError(PatchmillError):
    """A sound file that holds no patches. A folder passes over it."""


class DamagedCorpusError(PatchmillError):
    """Stored bytes differ from what the manifest or the index recorded."""
