"""The same as `heddle-predict`. Run with --help for the settings."""

from heddle.main import predict

if __name__ == "__main__":
    predict()
