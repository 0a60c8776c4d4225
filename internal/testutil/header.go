package testutil

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"
)

const headerPrelude = `
#include <cstddef>
#include <tuple>
template <class F> struct Function;
template <class R, class... A> struct Function<R(A...)> {
  static constexpr size_t arity = sizeof...(A);
  template <size_t i> using Parameter = std::tuple_element_t<i, std::tuple<A...>>;
};
// Anything will do for void and for an opaque type.
template <class T> constexpr bool points_to(size_t) { return false; }
template <class T> requires std::is_pointer_v<T> constexpr bool points_to(size_t bytes) {
  using Pointee = std::remove_pointer_t<T>;
  if constexpr (!std::is_void_v<Pointee> && requires { sizeof(Pointee); }) return sizeof(Pointee) == bytes;
  return true;
}
`

// A Header checks bindings made without cgo against the vendor's header, by collecting assertions in C++.
type Header struct {
	t      *testing.T
	flags  []string
	source strings.Builder
}

// IncludeHeader needs the optional part unless the header compiles. The assertions are compiled when the test ends.
func IncludeHeader(t *testing.T, part, header string, flags ...string) *Header {
	t.Helper()
	h := &Header{t: t, flags: append(flags, "-std=c++20", "-fsyntax-only", "-w")}
	h.source.WriteString("#include <" + header + ">\n")
	Need(t, part, Compile("c++", h.source.String(), h.flags...))
	h.source.WriteString(headerPrelude)
	t.Cleanup(func() {
		if err := Compile("c++", h.source.String(), h.flags...); err != nil {
			t.Error(err)
		}
	})
	return h
}

// Compile runs the C compiler on source in a language, "c" or "c++".
func Compile(language, source string, flags ...string) error {
	cc := exec.Command("cc", append(flags, "-x", language, "-")...)
	cc.Stdin = strings.NewReader(source)
	if output, err := cc.CombinedOutput(); err != nil {
		return fmt.Errorf("cc: %w\n%s", err, output)
	}
	return nil
}

// Line adds a line of source, such as an #if.
func (h *Header) Line(format string, args ...any) { fmt.Fprintf(&h.source, format+"\n", args...) }

// Equal asserts that a constant expression has the value of a Go integer.
func (h *Header) Equal(expression string, value any) {
	h.Line("static_assert((long long)(%s) == %d, %[1]q);", expression, value)
}

// Constants asserts the value of each expression.
func (h *Header) Constants(values map[string]int64) {
	for expression, value := range values {
		h.Equal(expression, value)
	}
}

// Declares asserts that there is a function of exactly that name.
func (h *Header) Declares(symbol string) {
	h.Line("#ifdef %s\n#error %[1]s is a macro\n#endif\nstatic_assert(std::is_function_v<decltype(%[1]s)>);", symbol)
}
