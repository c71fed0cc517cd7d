"""What `tokenloom bench` needs from inside the engine. The load comes from `tokenloom_bench`."""
