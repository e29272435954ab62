"""Models of transformers: exporting them, loading exports into them, and scoring them."""
