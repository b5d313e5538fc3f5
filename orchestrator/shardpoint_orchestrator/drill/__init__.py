"""`shardpoint drill`, which tries whether a program resumes to the same result."""
