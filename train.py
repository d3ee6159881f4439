"""The same as `heddle-train`. Run with --help for the settings."""

from heddle.main import train

if __name__ == "__main__":
    train()
