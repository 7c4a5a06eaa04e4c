import signal

# A shell starts a background job with SIGINT ignored, and the scripts that test Ctrl-C would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
