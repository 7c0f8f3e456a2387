"""A corpus's one geometry: log-polar or not, and its radii. What a source declares is believed, and all must agree."""

from collections import Counter
from collections.abc import Sequence

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import log
from patchmill.ingest.base.text import some_of
from patchmill.ingest.corpus.manifest import Manifest, Radii, same_radius
from patchmill.ingest.patch_kind import INNER_RADIUS, LOOKS
from patchmill.ingest.sources.survey import Survey

_REMEDY = "one corpus has one geometry, so ingest them into separate corpora"


def is_log_polar(surveys: Sequence[Survey], flag: str | None, base: Manifest | None) -> bool:
    declared = {part.patch_type: part.place for found in surveys for part in found.source.parts if part.patch_type}
    for entry in base.sources if base else ():
        if entry.patch_type:
            declared[entry.patch_type] = f"the corpus's source {entry.name}"
    kinds = [(patch_type, f"{place} has {patch_type} patches") for patch_type, place in declared.items()]
    _check_agree(kinds)
    claims = [(patch_type == "log-polar", claim) for patch_type, claim in kinds]
    if base is not None:
        claims.append((base.encoding.log_polar, f"the corpus has {_name(base.encoding.log_polar)} patches"))
    if flag is not None:
        claims.append((flag == "log-polar", f"--geometry says {flag}"))
    _check_agree(claims)
    votes: Counter[bool] = Counter()
    for found in surveys:
        layout, look = found.source.log_polar, LOOKS.get(found.look)
        votes[bool(look) if layout is None else layout] += found.patches
        if flag is not None:
            continue
        # A layout may be borrowed for other patches, so it is in doubt until their look bears it out.
        if layout is not None and (declared or look == layout):
            claims.append((layout, f"{found.source.path} has the layout of {_name(layout)} patches"))
        elif layout is None and look is not None and not any(part.patch_type for part in found.source.parts):
            claims.append((look, f"the patches of {found.source.path} look {_name(look)}"))
    _check_agree(claims, f"{_REMEDY}, or say with --geometry what they all are")
    log_polar = claims[0][0] if claims else votes.most_common(1)[0][0]
    if not (declared or flag or base):
        log.info(f"the patches are taken as {_name(log_polar)} (--geometry changes it)")
    return log_polar


def radii_of(surveys: Sequence[Survey], flag: Radii | None, base: Manifest | None, log_polar: bool) -> Radii | None:
    inner, held = INNER_RADIUS if log_polar else 0.0, base.encoding.radii if base else None
    scales = {part.scale: part.place for found in surveys for part in found.source.parts if part.scale}
    said = [(held, "the corpus has"), (flag, "--radii gives")]
    said += [((inner, scale), f"{place} has") for scale, place in scales.items()]
    claims = [(radii, f"{who} radii of {radii[0]:g} to {radii[1]:g} sigmas") for radii, who in said if radii]
    if not claims:
        return None
    (radii, claim), *others = claims
    for other, rival in others:
        if not all(map(same_radius, radii, other)):
            raise PatchmillError(f"{claim}, but {rival}; {_REMEDY}")
    if (radii[0] > 0) != log_polar or radii[0] >= radii[1]:
        rule = "above 0 and below the outer one" if log_polar else "0"
        raise PatchmillError(f"{claim}, but the inner radius of {_name(log_polar)} patches is {rule}")

    silent = [str(found.source.path) for found in surveys if not all(part.scale for part in found.source.parts)]
    if base is not None and held is None:
        silent.append("the corpus")
    if flag is None and silent:
        raise PatchmillError(
            f"{claim}, but those of {some_of(silent)} are unknown. If they are the same, say so with "
            f"--radii {radii[0]:g},{radii[1]:g}; otherwise ingest them into separate corpora"
        )
    return radii


def _check_agree(claims: Sequence[tuple[object, str]], remedy: str = _REMEDY) -> None:
    for value, claim in claims:
        if value != claims[0][0]:
            raise PatchmillError(f"{claims[0][1]}, but {claim}; {remedy}")


def _name(log_polar: bool) -> str:
    return "log-polar" if log_polar else "Cartesian"
