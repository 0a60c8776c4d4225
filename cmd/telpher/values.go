package main

import (
	"errors"
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"github.com/alecthomas/kong"

	"github.com/telpher-io/telpher/internal/userpath"
)

// minBareBytes is the least that a size without a unit can be. A smaller one was meant in some unit.
const minBareBytes = 1 << 20

var (
	bareNumber  = regexp.MustCompile(`^\s*[0-9.]*[1-9][0-9.]*\s*$`)
	leadingZero = regexp.MustCompile(`^[+-]?0[0-9]`)
)

// A strictValue reads one flag's or argument's text, from the command line or a variable, and refuses
// what the parser would take for something else. These tags in a command's fields steer it:
//
//	path:"file"     a path, which is expanded; with path:"stream", - is let through too
//	path:"dir"      a cache's directory, which may not look like a list either
//	verbatim:""     such a path is only checked, since kvcache.Open expands it
//	nonzero:""      0 would be taken for the default
//	small:""        a size may be a few bytes without a unit
type strictValue struct {
	kong.Mapper
	given *string
}

func readStrictly(parser *kong.Kong) error {
	return kong.Visit(parser.Model, func(node kong.Visitable, next kong.Next) error {
		if value, ok := node.(*kong.Value); ok && !value.IsBool() && (value.Flag != nil || value.Tag.Has("path")) {
			value.Mapper = &strictValue{Mapper: value.Mapper}
		}
		return next(nil)
	})
}

func (s *strictValue) Decode(ctx *kong.DecodeContext, target reflect.Value) error {
	// Variables and defaults go straight to the field, and the command line to a copy.
	typed := target != ctx.Value.Target
	token, err := ctx.Scan.PopValue("a")
	text := token.String()
	switch {
	case err != nil && token.IsEOL():
		return errors.New("its value is missing")
	case err != nil:
		return fmt.Errorf("%q looks like a flag, so the value is missing; if that is the value, join it with =", text)
	case typed && !ctx.Value.IsSlice() && s.given != nil && *s.given != text:
		return fmt.Errorf("it takes one value, and is given twice, as %q and %q", *s.given, text)
	case typed:
		s.given = &text
	}
	for _, item := range split(ctx.Value, text, typed) {
		if item, err = prepare(ctx.Value.Tag, item); err != nil {
			return err
		}
		escaped := item
		if ctx.Value.IsSlice() && ctx.Value.Tag.Sep != -1 {
			escaped = kong.JoinEscaped([]string{item}, ctx.Value.Tag.Sep)
		}
		if err := s.Mapper.Decode(ctx.WithScanner(kong.ScanAsType(kong.FlagValueToken, escaped)), target); err != nil {
			return err
		}
		if err := checkNumber(ctx.Value.Tag, item, target); err != nil {
			return err
		}
	}
	return nil
}

func split(value *kong.Value, text string, typed bool) []string {
	switch {
	case !typed && slices.Contains(value.Tag.Envs, dirsVariable):
		return userpath.SplitList(text)
	case !typed && value.Tag.Sep == ';':
		return splitQuotas(text)
	case value.IsSlice() && text != "":
		return kong.SplitEscaped(text, value.Tag.Sep)
	}
	return []string{text}
}

// prepare returns the text for the parser to read.
func prepare(tag *kong.Tag, text string) (string, error) {
	expand := userpath.Expand
	switch kind := tag.Get("path"); {
	case strings.TrimSpace(text) == "":
		return "", errors.New("it is empty: give a value, or leave it out")
	case kind == "" || kind == "stream" && text == "-":
		return text, nil
	case kind == "dir":
		expand = userpath.ExpandDir
	}
	path, err := expand(text)
	if err != nil {
		return "", fmt.Errorf("%q is not a path: %w", text, err)
	} else if tag.Has("verbatim") {
		return text, nil
	}
	return path, nil
}

// checkNumber looks at what text has just been read as, which is the last item of a list.
func checkNumber(tag *kong.Tag, text string, target reflect.Value) error {
	if target = reflect.Indirect(target); target.Kind() == reflect.Slice {
		target = target.Index(target.Len() - 1)
	}
	switch size, isSize := target.Interface().(byteSize); {
	case tag.Has("nonzero") && target.IsZero():
		return fmt.Errorf("%s is not allowed: give more, or leave it out for the default", text)
	case isSize && size < minBareBytes && bareNumber.MatchString(text) && !tag.Has("small"):
		return fmt.Errorf("%[1]s has no unit: write %[1]sGiB, say, or %[1]sB if bytes are meant", text)
	case !isSize && (target.CanInt() || target.CanUint()) && leadingZero.MatchString(text):
		return fmt.Errorf("%s would be read as octal: leave out the leading zero, and mind that commas separate sizes", text)
	}
	return nil
}
