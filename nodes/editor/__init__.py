"""What the editor calls or shows: routes, the self-test, the Report node, and the earlier pack's nodes."""
