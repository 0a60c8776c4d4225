package testutil

import (
	"cmp"
	"reflect"
	"strings"
	"time"
)

// JSONKeys returns a line for each key that encoding/json can write for a type, with the kind of its value.
func JSONKeys(path string, of reflect.Type) (lines []string) {
	switch kind := of.Kind(); {
	case of == reflect.TypeFor[time.Time]():
		return []string{path + " time"}
	case kind == reflect.Pointer:
		return JSONKeys(path, of.Elem())
	case kind == reflect.Slice:
		return JSONKeys(path+"[]", of.Elem())
	case kind >= reflect.Int && kind <= reflect.Uint64:
		return []string{path + " integer"}
	case kind != reflect.Struct:
		return []string{path + " " + kind.String()}
	}
	for field := range of.Fields() {
		name, options, _ := strings.Cut(field.Tag.Get("json"), ",")
		if strings.Contains(options, "omit") {
			name += "?"
		}
		if field.Anonymous && name == "" {
			lines = append(lines, JSONKeys(path, field.Type)...)
		} else if field.IsExported() && name != "-" {
			lines = append(lines, JSONKeys(path+"."+cmp.Or(name, field.Name), field.Type)...)
		}
	}
	return lines
}
