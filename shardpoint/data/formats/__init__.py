"""The readers of TFRecord and Parquet files."""
