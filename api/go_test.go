package api

import (
	"fmt"
	"go/types"
	"os"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/tools/go/packages"

	"github.com/telpher-io/telpher/internal/testutil/record"
)

func TestRecordOfGo(t *testing.T) {
	var public []string
	for _, p := range load(t, 0, "./...") {
		if p.Name != "main" && !strings.Contains(p.PkgPath, "/internal/") {
			public = append(public, p.PkgPath)
		}
	}
	var lines []string
	for _, p := range load(t, packages.NeedTypes, public...) {
		for _, name := range p.Types.Scope().Names() {
			if object := p.Types.Scope().Lookup(name); object.Exported() {
				lines = append(lines, describe(object)...)
			}
		}
	}
	for _, line := range lines {
		if strings.Contains(line, "internal/") {
			t.Errorf("users cannot name a type in: %s", line)
		}
	}
	record.Check(t, "go.txt", lines)
}

func describe(object types.Object) []string {
	name := local(object.Pkg().Path()) + "." + object.Name()
	switch object := object.(type) {
	case *types.Const:
		return []string{fmt.Sprintf("%s const %s = %s", name, spell(object.Type()), object.Val().ExactString())}
	case *types.Var:
		return []string{name + " var " + spell(object.Type())}
	case *types.TypeName:
		return describeType(name, types.Unalias(object.Type()))
	}
	return []string{name + " " + spell(object.Type())}
}

// describeType gives a line for each thing that can be added alone. An interface is one line, since a new method breaks those who implement it.
func describeType(name string, of types.Type) (lines []string) {
	if fields, isStruct := of.Underlying().(*types.Struct); isStruct {
		lines = append(lines, name+" type struct")
		for field := range fields.Fields() {
			if field.Exported() {
				lines = append(lines, fmt.Sprintf("%s.%s field %s", name, field.Name(), spell(field.Type())))
			}
		}
		// Options have to be free to gain a slice, and what is used through a pointer is not compared by value.
		isValue := len(lines) > fields.NumFields() || types.NewMethodSet(of).Len() > 0
		if types.Comparable(of) && isValue && !strings.HasSuffix(name, "Options") {
			lines = append(lines, name+" comparable")
		}
	} else {
		lines = append(lines, name+" type "+spell(of.Underlying()))
	}
	for method := range types.NewMethodSet(types.NewPointer(of)).Methods() {
		if m := method.Obj(); m.Exported() {
			receiver := "pointer"
			if types.NewMethodSet(of).Lookup(m.Pkg(), m.Name()) != nil {
				receiver = "value"
			}
			lines = append(lines, fmt.Sprintf("%s.%s %s method %s", name, m.Name(), receiver, spell(m.Type())))
		}
	}
	return lines
}

// spell writes a type without the names of parameters, which may change.
func spell(of types.Type) string {
	switch of := of.(type) {
	case *types.Signature:
		of = types.NewSignatureType(nil, nil, nil, unnamed(of.Params()), unnamed(of.Results()), of.Variadic())
		return types.TypeString(of, func(p *types.Package) string { return local(p.Path()) })
	case *types.Interface:
		var methods []string
		for m := range of.Methods() {
			methods = append(methods, m.Name()+" "+spell(m.Type()))
		}
		return "interface{" + strings.Join(methods, "; ") + "}"
	}
	return types.TypeString(of, func(p *types.Package) string { return local(p.Path()) })
}

func unnamed(tuple *types.Tuple) *types.Tuple {
	var variables []*types.Var
	for v := range tuple.Variables() {
		variables = append(variables, types.NewParam(0, nil, "", v.Type()))
	}
	return types.NewTuple(variables...)
}

// The variables of flags are in command.txt.
func TestRecordOfVariables(t *testing.T) {
	variable := regexp.MustCompile(`[^:]"(TELPHER_[A-Z0-9_]+)"`)
	var lines []string
	for p := range packages.Postorder(load(t, packages.NeedFiles|packages.NeedImports|packages.NeedDeps, "./cmd/telpher")) {
		if !strings.HasPrefix(p.PkgPath, module) {
			continue
		}
		for _, file := range p.GoFiles {
			for _, match := range variable.FindAllSubmatch(must(os.ReadFile(file))(t), -1) {
				lines = append(lines, string(match[1]))
			}
		}
	}
	record.Check(t, "variables.txt", lines)
}
