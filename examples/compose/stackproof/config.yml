# Without Alertmanager, stackproof sends alerts through its own channels.
# alerting:
#   channels:
#     - ntfy: {url: "https://ntfy.example/your-topic"}
