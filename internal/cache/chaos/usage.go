package chaos

import (
	"io/fs"
	"path/filepath"
	"strings"
	"syscall"
)

// Usage is what directories hold.
type Usage struct {
	// DiskBytes is what `du` would report.
	DiskBytes int64
	// Files leaves out the records.
	Files, Temporary []string
}

// Measure walks directories. Nothing may change them meanwhile.
func Measure(dirs []string) (usage Usage, err error) {
	for _, dir := range dirs {
		err := filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
			if err != nil {
				return err
			}
			usage.DiskBytes += info.Sys().(*syscall.Stat_t).Blocks * 512
			if strings.HasSuffix(path, ".tmp") {
				usage.Temporary = append(usage.Temporary, path)
			} else if !info.IsDir() && !strings.HasSuffix(path, ".record") {
				usage.Files = append(usage.Files, path)
			}
			return nil
		})
		if err != nil {
			return usage, err
		}
	}
	return usage, nil
}
