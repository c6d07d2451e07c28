# Muon for the blocks' matrices, and AdamW for the rest, at one rate.
name: Muon
