"""Step-by-step guidance of the embedded model through writing, running and fixing a script."""
