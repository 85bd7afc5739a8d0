"""What commands and programs do with runs and hosts, short of supervising one themselves."""
