"""From text to token stores, rows and latents."""
