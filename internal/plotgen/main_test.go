package main

import (
	"slices"
	"testing"
)

func TestReadRow(t *testing.T) {
	page := []byte("| a, b | 9 / 9 | 9 / 9 | 9 / 9 |\n| a | 1 / 2.5 | 3 / 4 | 5 / 6 | 0.9 |\n| c | 1 / 2 |\n")
	if got, err := readRow(page, "a"); err != nil || !slices.Equal(got, []rates{{1, 2.5}, {3, 4}, {5, 6}}) {
		t.Errorf("got %v, %v", got, err)
	}
	if _, err := readRow(page, "c"); err == nil {
		t.Error("a row with one workload was read")
	}
}
