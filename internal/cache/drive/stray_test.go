package drive

import (
	"context"
	"log/slog"
	"os"
	"testing"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/vfs"
	"github.com/telpher-io/telpher/internal/testutil"
)

type noRemovals struct{ vfs.OS }

func (noRemovals) Remove(string) error { return os.ErrPermission }

// A removal can fail while a scan runs, so the scan must not take every stray to be in its listing.
func TestStraysCountInFullAcrossAScan(t *testing.T) {
	d := New(t.TempDir(), Options{FS: vfs.OS{}, Threads: 1, Log: slog.New(slog.DiscardHandler)})
	defer d.Close()
	testutil.Check(t, d.Prepare(context.Background(), func() {}))
	d.system = noRemovals{}
	part, folders := proto.Part{Shelf: proto.Shelf{Ranks: 1}, Key: proto.Key{1}}, d.OverheadBytes()
	testutil.Check(t, os.WriteFile(d.Path(part), make([]byte, 8*proto.PageBytes), 0o600))
	if d.Remove(part, proto.PageBytes) == nil {
		t.Fatal("the removal was meant to fail")
	}
	files := testutil.Must(d.Scan(t.Context(), func() {}))(t)
	if got := d.OverheadBytes() - folders; len(files) > 0 || got != 8*proto.PageBytes {
		t.Fatalf("the scan lists %v, and the stray counts for %d bytes", files, got)
	}
}
