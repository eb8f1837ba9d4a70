"""What a hospital runs: batch jobs, the HTTP server, clinical exports and the benchmark."""
