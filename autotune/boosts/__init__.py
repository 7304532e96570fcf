"""Changes to how a stock DataLoader fetches and hands over, which leave its batches equal. One file for each."""
