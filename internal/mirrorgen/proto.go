package main

import (
	"cmp"
	"errors"
	"fmt"
	"go/ast"
	"go/doc"
	"go/parser"
	"go/token"
	"go/types"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
)

// definitions are the types of package proto that have mirrors.
type definitions struct {
	Tier, EventKind, Miss, Priority definition
	// Figures are Stats and TierStats.
	Figures []definition
}

// A definition is a struct with its fields, or a type with its constants.
type definition struct {
	Name, Doc string
	Members   []member
	// Tiers are the fields of type TierStats, which C and Python get from a call of their own.
	Tiers member
}

type member struct {
	Name, Type, Doc string
	// Foreign is the name in C and Python, ForeignDoc the comment with such names, and Value a constant's.
	Foreign, ForeignDoc string
	Value               int
	// Names are those of a line that declares several fields.
	Names []string
}

// Predicate is the comment without its subject, to follow the member's name.
func (m member) Predicate() string {
	return strings.TrimSuffix(strings.TrimPrefix(m.ForeignDoc, m.Foreign+" "), ".")
}

// readDefinitions reads the source, and not the compiled types, since those lack the comments.
func readDefinitions(folder string) (definitions, error) {
	paths, _ := filepath.Glob(filepath.Join(folder, "*.go")) // Fails only for a bad pattern.
	positions := token.NewFileSet()
	var files []*ast.File
	for _, path := range paths {
		file, err := parser.ParseFile(positions, path, nil, parser.ParseComments)
		if err != nil {
			return definitions{}, err
		}
		files = append(files, file)
	}
	pkg, err := doc.NewFromFiles(positions, files, "proto", doc.PreserveAST)
	if err != nil {
		return definitions{}, err
	}
	var all definitions
	var problems []error
	for _, t := range pkg.Types {
		switch t.Name {
		case "Tier":
			all.Tier = readConstants(t, 0)
		case "EventKind":
			all.EventKind = readConstants(t, 1)
		case "Miss":
			all.Miss = readConstants(t, 0)
		case "Priority":
			all.Priority = readConstants(t, 0)
		case "Stats", "TierStats":
			figures, err := readFigures(t)
			all.Figures, problems = append(all.Figures, figures), append(problems, err)
		}
	}
	return all, errors.Join(problems...)
}

// readConstants numbers a type's constants from first. The mirror in libtelpher compiles only if that is right.
func readConstants(t *doc.Type, first int) definition {
	d := definition{Name: t.Name, Doc: oneLine(t.Doc)}
	for i, spec := range t.Consts[0].Decl.Specs {
		constant := spec.(*ast.ValueSpec)
		m := member{Name: constant.Names[0].Name, Doc: oneLine(constant.Doc.Text()), Value: first + i}
		if m.Foreign = strings.ToUpper(snake(strings.TrimPrefix(m.Name, "Was"))); m.Name == "No"+t.Name {
			m.Foreign = "NONE"
		}
		d.Members = append(d.Members, m)
	}
	d.translateDocs()
	return d
}

func readFigures(t *doc.Type) (definition, error) {
	d := definition{Name: t.Name, Doc: oneLine(t.Doc)}
	for _, field := range t.Decl.Specs[0].(*ast.TypeSpec).Type.(*ast.StructType).Fields.List {
		m := member{Name: field.Names[0].Name, Type: types.ExprString(field.Type), Doc: oneLine(field.Doc.Text())}
		if m.Type == "TierStats" {
			for _, name := range field.Names {
				m.Names = append(m.Names, name.Name)
			}
			d.Tiers = m
			continue
		}
		tagged := field.Tag != nil && reflect.StructTag(strings.Trim(field.Tag.Value, "`")).Get("metric") != ""
		if len(field.Names) > 1 || m.Type != "int64" && m.Type != "bool" || !tagged || !strings.HasPrefix(m.Doc, m.Name+" ") {
			return d, fmt.Errorf("%s.%s: want one int64 or bool on its line, with a metric tag and a comment that begins with its name", t.Name, m.Name)
		}
		m.Foreign = snake(m.Name)
		d.Members = append(d.Members, m)
	}
	d.translateDocs()
	return d, nil
}

var word = regexp.MustCompile(`\w+`)

func (d *definition) translateDocs() {
	foreign := map[string]string{}
	for _, m := range d.Members {
		foreign[m.Name] = m.Foreign
	}
	for i, m := range d.Members {
		d.Members[i].ForeignDoc = word.ReplaceAllStringFunc(m.Doc, func(w string) string { return cmp.Or(foreign[w], w) })
	}
}

func oneLine(text string) string { return strings.Join(strings.Fields(text), " ") }
