"""Where bytes live: a disk, S3, or any fsspec store."""
