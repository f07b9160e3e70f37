"""Operating system integration: settings, secrets, files, threads and event loops."""
