"""The plan for real outputs and latents. It evaluates the factors at chosen points, several for each sample."""
