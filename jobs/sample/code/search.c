/* Returns the index of the first value that is not less than the target. */
int find_lower_bound(const int *values, int count, int target) {
    int low = 0, high = count;
    while (low < high) {
        int middle = low + (high - low) / 2;
        if (values[middle] < target) low = middle + 1;
        else high = middle;
    }
    return low;
}
