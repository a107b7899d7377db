"""The real frontend in headless Chromium. Screenshots go to .work/screenshots."""
