"""Names to Gymnasium envs, and spaces to arrays. Nothing here imports torch."""
