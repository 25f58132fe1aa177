"""The queues and the event, over the native `Channel` of finished pickles."""
