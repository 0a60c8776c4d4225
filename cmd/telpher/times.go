package main

import (
	"fmt"
	"reflect"
	"regexp"
	"strings"
	"time"

	"github.com/alecthomas/kong"
)

var inDays = regexp.MustCompile(`^([0-9.]+)d(.*)$`)

// readDuration knows days too.
func readDuration(text string) (time.Duration, error) {
	spelt := text
	if parts := inDays.FindStringSubmatch(text); parts != nil {
		// The library's sum reports an overflow.
		spelt = strings.Repeat(parts[1]+"h", 24) + parts[2]
	}
	duration, err := time.ParseDuration(spelt)
	if err != nil {
		return 0, fmt.Errorf("%q is not a time such as 90m, 24h or 7d", text)
	}
	return duration, nil
}

// readDate takes one without a zone for this host's.
func readDate(text string) (time.Time, error) {
	for _, layout := range []string{time.RFC3339, "2006-01-02T15:04Z07:00", "2006-01-02T15:04:05", "2006-01-02T15:04", time.DateOnly} {
		if date, err := time.ParseInLocation(layout, strings.Replace(text, " ", "T", 1), time.Local); err == nil {
			return date, nil
		}
	}
	return time.Time{}, fmt.Errorf("%q is not a date such as 2030-01-31, '2030-01-31 18:00' or 2030-01-31T18:00:00Z", text)
}

// readWith has the parser read every flag of a type with a function.
func readWith[T any](read func(string) (T, error)) kong.Option {
	return kong.TypeMapper(reflect.TypeFor[T](), kong.MapperFunc(func(ctx *kong.DecodeContext, target reflect.Value) error {
		var text string
		if err := ctx.Scan.PopValueInto("time", &text); err != nil {
			return err
		}
		value, err := read(text)
		target.Set(reflect.ValueOf(value))
		return err
	}))
}
