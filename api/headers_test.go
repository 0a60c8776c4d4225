package api

import (
	"debug/dwarf"
	"debug/elf"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/abitest"
	"github.com/telpher-io/telpher/internal/testutil/record"
)

func TestRecordOfC(t *testing.T) {
	source := string(must(os.ReadFile("../include/telpher.h"))(t))
	var lines []string
	for _, macro := range regexp.MustCompile(`(?m)^#define (\w+) (\S+)`).FindAllStringSubmatch(source, -1) {
		if macro[1] == "TELPHER_ABI_VERSION" {
			macro[2] = "a number that rises"
		}
		lines = append(lines, macro[1]+" = "+macro[2])
	}
	// The compiler describes a function only if something has its type.
	for _, function := range regexp.MustCompile(`(?m)^\w.*\b(telpher_\w+)\(`).FindAllStringSubmatch(source, -1) {
		source += fmt.Sprintf("__typeof__(%s) *function_%[1]s;\n", function[1])
	}
	for _, d := range declarations(t, "c", source) {
		if name, isFunction := strings.CutPrefix(d.name, "function_"); isFunction {
			lines = append(lines, name+" "+d.of.(*dwarf.PtrType).Type.String())
		} else if strings.HasPrefix(d.name, "telpher_") {
			lines = append(lines, d.members()...)
		} else if enum, is := d.of.(*dwarf.EnumType); is && strings.HasPrefix(enum.Val[0].Name, "TELPHER_") {
			lines = append(lines, d.members()...)
		}
	}
	record.Check(t, "c.txt", lines)
}

// Kernels that were compiled against an earlier header keep reading the ring as that header laid it out.
// Package ring holds the host's side to today's header.
func TestRecordOfTheDeviceHeader(t *testing.T) {
	const prelude = "#define __device__\nextern struct Triple { unsigned x, y, z; } threadIdx, blockDim;\n"
	source := string(must(os.ReadFile("../include/telpher_device.cuh"))(t))
	shared := []string{"Mirror", "Descriptor", "Command", "Progress", "Ring", "Request", "Slot"}
	var lines []string
	for _, d := range declarations(t, "c++", prelude+source) {
		name, isDetail := strings.CutPrefix(d.name, "telpher::detail::")
		switch {
		case d.value != nil:
			lines = append(lines, fmt.Sprint(d.name, " = ", d.value))
		case isDetail && slices.Contains(shared, name):
			lines = append(append(lines, d.members()...), fmt.Sprintf("%s has %d bytes", d.name, d.of.Size()))
		case !isDetail && strings.HasPrefix(d.name, "telpher::"):
			lines = append(lines, d.members()...)
		}
	}
	public := regexp.MustCompile(`(?s)namespace detail \{.*// namespace detail`).ReplaceAllString(source, "")
	functions := regexp.MustCompile(`(?m)^(template <.*>\n)?__device__ (?:\w+ )*?inline ([^{]+) \{`)
	for _, f := range functions.FindAllStringSubmatch(public, -1) {
		lines = append(lines, strings.Join(strings.Fields(f[1]+f[2]), " "))
	}
	if found, all := len(functions.FindAllString(public, -1)), strings.Count(public, "\n__device__"); found != all {
		t.Errorf("%d of the header's %d functions were understood", found, all)
	}
	record.Check(t, "device-header.txt", lines)
}

// A declaration is a type, a variable or a constant, as the compiler sees it.
type declaration struct {
	name  string
	of    dwarf.Type
	value any
}

// members leaves out a struct's size and its spare words, which later releases may use.
func (d declaration) members() (lines []string) {
	of := d.of
	if alias, is := of.(*dwarf.TypedefType); is {
		of = alias.Type
	}
	switch of := of.(type) {
	case *dwarf.StructType:
		for _, field := range of.Field {
			if field.Name != "unused" && field.Name != "reserved" {
				lines = append(lines, fmt.Sprintf("%s.%s at %d: %s", d.name, field.Name, field.ByteOffset, spellC(field.Type)))
			}
		}
	case *dwarf.EnumType:
		for _, value := range of.Val {
			lines = append(lines, fmt.Sprintf("%s = %d", strings.TrimPrefix(d.name+"::"+value.Name, "::"), value.Val))
		}
	default:
		lines = append(lines, fmt.Sprintf("%s is %s", d.name, spellC(of)))
	}
	return lines
}

// spellC evens out how compilers name the same type.
func spellC(of dwarf.Type) string {
	return strings.NewReplacer("long long unsigned int", "unsigned long long", "short unsigned int", "unsigned short").Replace(of.String())
}

func declarations(t *testing.T, language, source string) (all []declaration) {
	testutil.Need(t, "cc", abitest.Compile(language, "", "-fsyntax-only"))
	object := filepath.Join(t.TempDir(), "header.o")
	check(t, abitest.Compile(language, source, "-c", "-g", "-w", "-fno-eliminate-unused-debug-types", "-fno-eliminate-unused-debug-symbols", "-o", object))
	file := must(elf.Open(object))(t)
	defer file.Close()
	data := must(file.DWARF())(t)
	var scopes []string
	for reader := data.Reader(); ; {
		entry := must(reader.Next())(t)
		if entry == nil {
			return all
		}
		name, _ := entry.Val(dwarf.AttrName).(string)
		qualified, at := strings.Join(scopes, "")+name, entry.Offset
		switch entry.Tag {
		case dwarf.TagCompileUnit:
			scopes = append(scopes, "")
			continue
		case dwarf.TagNamespace:
			scopes = append(scopes, name+"::")
			continue
		case 0:
			scopes = scopes[:len(scopes)-1]
		case dwarf.TagVariable:
			at, _ = entry.Val(dwarf.AttrType).(dwarf.Offset)
			fallthrough
		case dwarf.TagTypedef, dwarf.TagStructType, dwarf.TagEnumerationType:
			if name != "" || entry.Tag == dwarf.TagEnumerationType {
				all = append(all, declaration{qualified, must(data.Type(at))(t), entry.Val(dwarf.AttrConstValue)})
			}
		}
		reader.SkipChildren()
	}
}
