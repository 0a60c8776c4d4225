// Package mounts reads tables in the form of /etc/fstab and /proc/self/mounts.
package mounts

import (
	"os"
	"path/filepath"
	"strings"
)

// An Entry is one line of a table.
type Entry struct{ Source, Point, Kind string }

// Of returns the deepest and latest entry that has the path.
func Of(table, path string) (found Entry) {
	unescape := strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`).Replace
	for line := range strings.Lines(table) {
		if words := strings.Fields(line); len(words) >= 3 && words[0][0] != '#' {
			m := Entry{unescape(words[0]), filepath.Clean(unescape(words[1])), words[2]}
			if strings.HasPrefix(path+"/", strings.TrimSuffix(m.Point, "/")+"/") && len(m.Point) >= len(found.Point) {
				found = m
			}
		}
	}
	return found
}

// Missing returns the point of a planned file system that the path would be on, were it mounted, or "".
func Missing(planned, mounted, path string) string {
	if point := Of(planned, path).Point; len(point) > max(len(Of(mounted, path).Point), 1) {
		return point
	}
	return ""
}

// MissingHere is Missing with this host's tables. A host without them misses none.
func MissingHere(path string) string {
	planned, _ := os.ReadFile("/etc/fstab")
	mounted, _ := os.ReadFile("/proc/self/mounts")
	path, err := filepath.EvalSymlinks(path)
	if err != nil || len(mounted) == 0 {
		return ""
	}
	return Missing(string(planned), string(mounted), path)
}
