package testutil

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"io/fs"
	"path/filepath"
	"strconv"
)

// A BoundCall is a place in the bindings such as f.call(a, b), where f is a variable made by bind("symbol").
type BoundCall struct {
	Symbol, Method string
	position       token.Position
	// pointees has, for each argument that points into Go, the size of what is there. The others are 0.
	pointees []int64
}

// Calls finds the calls in the test's own package.
func (h *Header) Calls() (calls []BoundCall) {
	set, files, info := h.parse()
	symbols := map[string]string{}
	for _, file := range files {
		for node := range ast.Preorder(file) {
			if spec, ok := node.(*ast.ValueSpec); ok && len(spec.Values) == 1 {
				if name, ok := onlyArgument(spec.Values[0]).(*ast.BasicLit); ok && name.Kind == token.STRING {
					symbols[spec.Names[0].Name], _ = strconv.Unquote(name.Value)
				}
			}
		}
	}
	for _, file := range files {
		for node := range ast.Preorder(file) {
			call, ok := node.(*ast.CallExpr)
			if !ok {
				continue
			}
			if method, ok := call.Fun.(*ast.SelectorExpr); ok && symbols[types.ExprString(method.X)] != "" {
				found := BoundCall{Symbol: symbols[types.ExprString(method.X)], Method: method.Sel.Name, position: set.Position(call.Pos())}
				for _, argument := range call.Args {
					found.pointees = append(found.pointees, pointee(info.TypeOf(onlyArgument(onlyArgument(argument)))))
				}
				calls = append(calls, found)
			}
		}
	}
	if len(calls) == 0 {
		h.t.Error("the package has no calls to check")
	}
	return calls
}

// Fits asserts that the function takes the call's arguments and extra more, and that its pointers are to things of the right size.
func (h *Header) Fits(call BoundCall, extra int) {
	h.Line("static_assert(Function<decltype(%s)>::arity == %d, %q);", call.Symbol, len(call.pointees)+extra, call.position)
	for i, bytes := range call.pointees {
		if bytes > 0 {
			h.Line("static_assert(points_to<Function<decltype(%s)>::Parameter<%d>>(%d), %q);", call.Symbol, i, bytes, call.position)
		}
	}
}

// parse imports only unsafe, since the types that matter are the package's own.
func (h *Header) parse() (*token.FileSet, []*ast.File, *types.Info) {
	set, info := token.NewFileSet(), &types.Info{Types: map[ast.Expr]types.TypeAndValue{}}
	names, _ := filepath.Glob("*.go")
	var files []*ast.File
	for _, name := range names {
		file, err := parser.ParseFile(set, name, nil, parser.SkipObjectResolution)
		if err != nil {
			h.t.Fatal(err)
		}
		files = append(files, file)
	}
	_, _ = (&types.Config{Importer: onlyUnsafe{}, Error: func(error) {}}).Check("", set, files, info)
	return set, files, info
}

type onlyUnsafe struct{}

func (onlyUnsafe) Import(path string) (*types.Package, error) {
	if path == "unsafe" {
		return types.Unsafe, nil
	}
	return nil, fs.ErrNotExist
}

// onlyArgument returns x of f(x), and otherwise nil.
func onlyArgument(e ast.Expr) ast.Expr {
	if call, ok := e.(*ast.CallExpr); ok && len(call.Args) == 1 {
		return call.Args[0]
	}
	return nil
}

// pointee takes an array for its elements, and leaves structs to assertions of their own.
func pointee(t types.Type) int64 {
	pointer, ok := t.(*types.Pointer)
	if !ok {
		return 0
	}
	element := pointer.Elem()
	if array, ok := element.(*types.Array); ok {
		element = array.Elem()
	}
	if _, isStruct := element.Underlying().(*types.Struct); isStruct {
		return 0
	}
	return types.SizesFor("gc", "amd64").Sizeof(element)
}
