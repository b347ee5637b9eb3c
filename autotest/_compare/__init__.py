"""Compare two recordings, and find the first tensor that diverges. No model runs here, and no rank."""
