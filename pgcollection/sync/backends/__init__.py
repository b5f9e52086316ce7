"""The transports, one file each, behind `protocol.Backend`."""
