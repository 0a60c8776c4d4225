// Mirrorgen writes everything that repeats a definition in another language or package.
// Run it with go generate ./internal/mirrorgen.
//
// Tiers, kinds of event, reasons for a miss, priorities and counters are defined in internal/cache/proto, and go from there to kvcache,
// telpher.h, libtelpher and Python. The C ABI's other structs and numbers go from telpher.h to Python.
package main

//go:generate go run . ../..

import (
	"bytes"
	"embed"
	"fmt"
	"go/format"
	"log"
	"os"
	"path/filepath"
	"strings"
	"text/template"
)

const headerPath = "include/telpher.h"

// mirrors are written in this order, each by the template of its file's name. The header comes first, since Python follows it.
var mirrors = []struct {
	path string
	// section says that only the lines between the file's two markers are generated.
	section bool
}{
	{headerPath, true},
	{"kvcache/mirror_gen.go", false},
	{"cmd/libtelpher/stats_gen.go", false},
	{"python/telpher/_enums.py", false},
	{"python/telpher/_stats.py", false},
	{"python/telpher/_abi.py", true},
}

//go:embed templates/*
var templateFiles embed.FS

var templates = template.Must(template.New("").Funcs(template.FuncMap{
	"snake": snake, "upper": strings.ToUpper, "wrap": wrap,
}).ParseFS(templateFiles, "templates/*"))

func main() {
	log.SetFlags(0)
	if len(os.Args) != 2 {
		log.Fatal("usage: mirrorgen REPOSITORY")
	}
	files, err := generate(os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	for path, content := range files {
		if err := os.WriteFile(filepath.Join(os.Args[1], path), content, 0o644); err != nil {
			log.Fatal(err)
		}
	}
}

// generate returns what each mirror under root should hold.
func generate(root string) (map[string][]byte, error) {
	var data struct {
		definitions
		Header header
	}
	var err error
	if data.definitions, err = readDefinitions(filepath.Join(root, "internal/cache/proto")); err != nil {
		return nil, err
	}
	files := map[string][]byte{}
	for _, m := range mirrors {
		var text bytes.Buffer
		if err := templates.ExecuteTemplate(&text, filepath.Base(m.path)+".tmpl", data); err != nil {
			return nil, err
		}
		content := text.Bytes()
		if m.section {
			content, err = replaceSection(filepath.Join(root, m.path), content)
		} else if filepath.Ext(m.path) == ".go" {
			content, err = format.Source(content)
		}
		if err == nil && m.path == headerPath {
			data.Header, err = parseHeader(string(content))
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", m.path, err)
		}
		files[m.path] = content
	}
	return files, nil
}

// replaceSection puts a new section in the place of a file's old one. Its first and last lines are the markers.
func replaceSection(path string, section []byte) ([]byte, error) {
	old, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	lines := bytes.SplitAfter(section, []byte("\n"))
	first, last := lines[0], lines[len(lines)-2]
	before, rest, _ := bytes.Cut(old, first)
	_, after, found := bytes.Cut(rest, last)
	if !found {
		return nil, fmt.Errorf("it lacks the line %q, or after it %q", first, last)
	}
	return bytes.Join([][]byte{before, section, after}, nil), nil
}
