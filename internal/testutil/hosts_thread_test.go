package testutil

import (
	"fmt"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// Only a user who may not change namespaces can fail this.
func TestAThreadThatStayedAtHomeLivesOn(t *testing.T) {
	// More than one, since the main thread never ends.
	var threads [4]int
	for i := range threads {
		if err := onOwnThread(func() error { threads[i] = unix.Gettid(); return nil }); err != nil {
			t.Fatal(err)
		}
	}
	time.Sleep(50 * time.Millisecond)
	for _, thread := range threads {
		if _, err := os.Stat(fmt.Sprintf("/proc/self/task/%d", thread)); err != nil {
			t.Errorf("the thread has ended, and its children with it: %v", err)
		}
	}
}
