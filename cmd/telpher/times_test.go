package main

import (
	"fmt"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/testutil"
)

func TestTimesAsPeopleWriteThem(t *testing.T) {
	for text, want := range map[string]time.Duration{"0": 0, "90m": 90 * time.Minute, "-1s": -time.Second, "7d": 168 * time.Hour, "1.5d": 36 * time.Hour, "1d12h": 36 * time.Hour} {
		testutil.Equal(t, text, testutil.Must(readDuration(text))(t), want)
	}
	for _, text := range []string{"24", "1d5", "1d-1h", "7 days", "999999d", "d"} {
		testutil.WantWords(t, fmt.Sprint(testutil.ErrOf(readDuration(text))), "such as 90m")
	}
	for text, want := range map[string]time.Time{
		"2030-01-31": time.Date(2030, 1, 31, 0, 0, 0, 0, time.Local), "2030-01-31 18:00": time.Date(2030, 1, 31, 18, 0, 0, 0, time.Local),
		"2030-01-31T18:00:00+01:00": time.Date(2030, 1, 31, 17, 0, 0, 0, time.UTC),
	} {
		testutil.Equal(t, text, testutil.Must(readDate(text))(t).Unix(), want.Unix())
	}
	testutil.WantWords(t, fmt.Sprint(testutil.ErrOf(readDate("01/02/2030"))), "such as 2030-01-31")
}
