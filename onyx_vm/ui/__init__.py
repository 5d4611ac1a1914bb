"""The web page of `onyx ui` and `onyx trace --html`."""
