"""Evidence about a loader, the policy that turns it into allowed settings, and repairs."""
