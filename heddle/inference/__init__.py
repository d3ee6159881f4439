"""A model on its data: assembling it, storing it, running it exactly, and answering with it."""
