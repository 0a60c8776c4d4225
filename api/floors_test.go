package api

import (
	"path"
	"strings"
	"testing"

	"golang.org/x/tools/go/packages"
)

// floors has the layers of docs/internals/architecture.md. A package is on its nearest folder's floor.
// Any other under internal is a helper, which is as high as the highest package that it imports.
var floors = map[string]int{
	"device": 1, "internal/gpu": 1, "pool": 2, "buffer": 3, "transfer": 4,
	"kvcache": 5, "internal/cache": 5, "bench": 6, "doctor": 6, "deploy": 6, "cmd": 6, "examples": 6, "api": 6,
}

// home returns the entry of floors that a package is under, or "" for a helper.
func home(p *packages.Package) string {
	for folder := local(p.PkgPath); folder != "."; folder = path.Dir(folder) {
		if floors[folder] > 0 {
			return folder
		}
	}
	return ""
}

func TestImportsPointDown(t *testing.T) {
	for _, p := range load(t, packages.NeedImports|packages.NeedDeps, "./...") {
		own := home(p)
		if own == "" {
			if !strings.HasPrefix(local(p.PkgPath), "internal/") {
				t.Errorf("%s is on no floor", p.PkgPath)
			}
			continue
		}
		for used := range packages.Postorder([]*packages.Package{p}) {
			if strings.HasPrefix(used.PkgPath, module) && floors[home(used)] > floors[own] {
				t.Errorf("%s, on floor %d, depends on %s, on floor %d", local(p.PkgPath), floors[own], local(used.PkgPath), floors[home(used)])
			}
		}
	}
}
