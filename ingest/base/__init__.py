"""What every layer stands on: errors, the log, durable files, threads, and the job's allocation."""
