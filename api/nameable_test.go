package api

import (
	"go/token"
	"go/types"
	"regexp"
	"slices"
	"strings"
	"testing"

	"golang.org/x/tools/go/packages"
)

func TestUsersCanNameEveryTypeInThePublicPackages(t *testing.T) {
	var public []string
	for _, p := range load(t, 0, "./...") {
		if p.Name != "main" && !strings.Contains(p.PkgPath, "/internal/") {
			public = append(public, p.PkgPath)
		}
	}
	var exported []types.Object
	aliased := map[string]bool{}
	for _, p := range load(t, packages.NeedTypes, public...) {
		for _, name := range p.Types.Scope().Names() {
			if object := p.Types.Scope().Lookup(name); object.Exported() {
				exported = append(exported, object)
				if alias, ok := object.(*types.TypeName); ok && alias.IsAlias() {
					aliased[types.Unalias(alias.Type()).String()] = true
				}
			}
		}
	}
	ours := regexp.MustCompile(regexp.QuoteMeta(module) + `[\w/]+\.(\w+)`)
	for _, object := range exported {
		for _, shown := range shownBy(object) {
			for _, match := range ours.FindAllStringSubmatch(shown.Type().String(), -1) {
				if !aliased[match[0]] && (!token.IsExported(match[1]) || strings.Contains(match[0], "/internal/")) {
					t.Errorf("users cannot name %s in %s", local(match[0]), shown)
				}
			}
		}
	}
}

// shownBy returns an object and, if it is a type, its exported fields and methods.
func shownBy(object types.Object) []types.Object {
	shown := []types.Object{object}
	if _, isType := object.(*types.TypeName); !isType {
		return shown
	}
	switch underlying := object.Type().Underlying().(type) {
	case *types.Struct:
		for field := range underlying.Fields() {
			shown = append(shown, field)
		}
	case *types.Interface:
		for method := range underlying.Methods() {
			shown = append(shown, method)
		}
	default:
		shown = append(shown, types.NewVar(token.NoPos, object.Pkg(), object.Name(), underlying))
	}
	for method := range types.NewMethodSet(types.NewPointer(object.Type())).Methods() {
		shown = append(shown, method.Obj())
	}
	return slices.DeleteFunc(shown, func(o types.Object) bool { return !o.Exported() })
}
