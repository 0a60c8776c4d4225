package sim

import (
	"encoding/json"
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
)

var plantedFlag = flag.Bool("planted", false, "build the package with each planted bug, and want its test to fail")

// A bug replaces one piece of the product's source, in a build of its own.
type bug struct {
	name, file, right, wrong string
	// test has to fail, and to say this.
	test, symptom string
}

var bugs = []bug{
	// The storms have to find these by themselves.
	{"an extent is reused when its client's socket closes", "owner/client.go",
		"l.void()\n\t\t\tc.leaseOrder.Push(l, &l.order)", "l.end(proto.Ending{})", "TestStorms", "while a client can still touch it|wrong bytes"},
	{"a file's data is not checked", "drive/read.go",
		"return timing, header.CheckPiece(piece, sum)", "_ = sum\n\treturn timing, nil", "TestStorms", "wrong bytes"},
	{"a file that cannot be removed is forgotten", "drive/drive.go",
		"d.setStray(path, diskBytes)\n\treturn err", "return err", "TestStorms", "over the cap|and it counts"},
	{"a hold does not reach the arena", "owner/ranking.go",
		"e.holds > 0 && e.lacksFile() || e.busyInRAM()", "e.busyInRAM()", "TestStorms", "a held chunk has been evicted"},
	{"a tier that is down is never tried again", "owner/health.go",
		"case t.state == down && !t.clogged():", "case false:", "TestStorms", "to be served"},
	{"a file is left open after a failed read", "drive/read.go",
		"if r.file != nil {", "if r.file != nil && err == nil {", "TestStorms", "files or locks open"},
	{"trimming frees a part's last, partial page", "arena/allocator.go",
		"last, left := 0, RoundUp(size)", "last, left := 0, max(size&^(PageBytes-1), PageBytes)", "TestStorms", "a part's room|is granted"},
	{"trimming forgets the extents after the cut", "arena/allocator.go",
		"a.Free(extents[last+1:])", "", "TestStorms", "bytes in the arena"},
	{"a trimmed part keeps scratch bytes for padding", "owner/ram.go",
		"clear(last[int64(len(last))-(r.size()-r.bytes):])", "clear(last[int64(len(last))-(proto.RoundUp(r.plainBytes)-r.plainBytes):])", "TestStorms", "padding is not zero|wrong bytes"},
	{"a read gets too little room", "format/size.go",
		"return max(diskBytes-proto.PageBytes, proto.PageBytes)", "return max(diskBytes-2*proto.PageBytes, proto.PageBytes)", "TestEachTierKeepsTheForm", "has grown"},
	{"erasing leaves the records", "owner/forget.go",
		"d.removeRecords(op, covered)", "nil", "TestStorms", "record is left"},
	{"a record is outside the cap", "drive/drive.go",
		" + d.recordBytes.Load()", "", "TestStorms", "over the cap|and it counts"},
	{"a part loses its tokens on the way to a file", "owner/write.go",
		"Form: o.formOf(e, r),", "Form: proto.Form{Codec: r.codec, Bytes: r.bytes},", "TestStorms", "tokens has come back"},
	{"a false record overrules a client's", "owner/record.go",
		"if !r.Equal(announced) {", "if false {", "TestDamagedAndFalseRecords", "the splits are"},
	{"one rank's load ends a hold", "owner/hold.go",
		"w.loaded == l.shelf.AllRanks()", "true", "TestAHoldEndsWithOthersLoads", "after its own loads"},
	{"a tenant does not evict for its quota of RAM", "owner/quota.go",
		"a.overRAM(l.size()); {", "a.overRAM(0); {", "TestStorms", "over its quota of RAM"},
	{"a quota of disk does not count the running writes", "owner/quota.go",
		"excess := a.diskBytes + a.writingBytes - a.DiskBytes", "excess := a.diskBytes - a.DiskBytes", "TestStorms", "over its quota of disk"},
	{"an erasure leaves the backends out", "owner/forget.go",
		"|| t.dir == nil && f.Reach != proto.OneDirectory", "", "TestStorms", "erased tenant"},
	{"a successor shares memory that is in use", "owner/legacy.go",
		"; r.pins == 0 {", "; true {", "TestStorms", "inherited while a client can still touch it"},
	{"a successor does not copy what it cannot share", "owner/legacy.go",
		"copy(copies[i][0], copies[i][1]); ", "", "TestStorms", "padding is not zero|wrong bytes"},
	{"an erasure lets a job go on storing", "owner/bar.go",
		"if l.batch.Submitted != 0 {", "if false {", "TestAnErasureReachesStoresUnderWay", "want dropped"},
	{"a scan takes no notice of expiries", "drive/expiry.go",
		"files[i].Expiry = header.Form.Expiry", "_ = header", "TestATimeToLive", "after its time"},

	// These take away what makes clients fair and mounts safe.
	{"leases have no budget", "owner/leases.go",
		"return own+l.size() <= left/2", "return left != -1", "TestAStoppedClientWithFiveStores", "a load from disk"},
	{"holds have no budget", "owner/hold.go",
		"if s.owner.clients.connected < 2 ||", "if true ||", "TestAHolderOfAHundredChunks", "deadline exceeded"},
	{"a stopped client's store is waited for", "owner/lease.go",
		"&& !l.waitFor(storer) {", "&& false {", "TestNoClientDelaysAnother", "a part has waited"},
	{"a directory is not tied to its file system", "drive/ties.go",
		"d.tie.Store(&p)", "d.tie.Store(&place{mountPoint: \"/\", Volume: p.Volume})", "TestAnUnmounted", "below a mount"},
	{"dead owners count against the limit", "shared/membership.go",
		"err = d.dismissStale(b)", "err = errCrowded", "TestASharedDirectoryOutlivesAnyNumberOfKills", "share it already"},
	{"a lock is trusted on a network file system", "drive/place.go",
		"(space.Networked || unlockable)", "space.Networked && unlockable", "TestOneNetworkFolderOnTwoHosts", "in use by another"},
}

// Without -planted it checks only that each bug still has its place.
func TestPlantedBugs(t *testing.T) {
	for _, b := range bugs {
		t.Run(b.name, func(t *testing.T) {
			path := testutil.Must(filepath.Abs("../" + b.file))(t)
			source := string(testutil.Must(os.ReadFile(path))(t))
			testutil.Equal(t, "places for the bug in "+b.file, strings.Count(source, b.right), 1)
			if !*plantedFlag {
				return
			}
			dir := t.TempDir()
			overlay := testutil.Must(json.Marshal(map[string]any{"Replace": map[string]string{path: dir + "/planted.go"}}))(t)
			testutil.Check(t, os.WriteFile(dir+"/planted.go", []byte(strings.Replace(source, b.right, b.wrong, 1)), 0o600))
			testutil.Check(t, os.WriteFile(dir+"/overlay.json", overlay, 0o600))
			output, err := exec.CommandContext(t.Context(), "go", "test", "-overlay", dir+"/overlay.json", "-vet=off", "-cpu=1", "-run", b.test, ".").CombinedOutput()
			symptom := regexp.MustCompile(`_test\.go:\d+: (.*(?:` + b.symptom + `).*)`).FindSubmatch(output)
			if err == nil || symptom == nil {
				t.Fatalf("%s has not caught it:\n%s", b.test, output)
			}
			t.Logf("%.200s", symptom[1])
		})
	}
}
