"""What the connector of any engine needs. It imports no engine, and is no part of the public interface."""
