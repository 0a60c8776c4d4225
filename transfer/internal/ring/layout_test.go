package ring

import (
	"fmt"
	"os/exec"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer/internal/memory"
)

var capital = regexp.MustCompile("[A-Z]")

// claims returns C++ expressions that are true if the header agrees with this package.
func claims() (all []string) {
	for name, of := range map[string]reflect.Type{
		"Mirror": reflect.TypeFor[mirror](), "Descriptor": reflect.TypeFor[descriptor](), "Command": reflect.TypeFor[commandWords](),
		"Progress": reflect.TypeFor[progress](), "Ring": reflect.TypeFor[ringHead](), "Request": reflect.TypeFor[request](), "Slot": reflect.TypeFor[slot](),
	} {
		all = append(all, fmt.Sprintf("sizeof(%s) == %d", name, of.Size()))
		for field := range of.Fields() {
			if field.Name != "_" && field.Name != "gate" {
				member := strings.ToLower(capital.ReplaceAllString(field.Name, "_$0"))
				all = append(all, fmt.Sprintf("__builtin_offsetof(%s, %s) == %d && sizeof(%[1]s::%[2]s) == %[4]d", name, member, field.Offset, field.Type.Size()))
			}
		}
	}
	for name, value := range map[string]uint32{
		"__builtin_offsetof(Slot, inside)": 0, "__builtin_offsetof(Slot, state)": stateOffset,
		"version": version, "some_direct": someDirect, "beyond_device": beyondDevice, "may_read": uint32(memory.Read), "may_write": uint32(memory.Write),
		"op_put": opPut, "op_get": opGet, "op_put_all": opPutAll, "op_get_all": opGetAll,
		"op_put_pocket": opPutPocket, "op_write": opWrite, "op_add": opAdd, "pocket_count": pocketCount, "crumb_bytes": crumbBytes,
	} {
		all = append(all, fmt.Sprintf("%s == %d", name, value))
	}
	for name, status := range map[string]Status{
		"Ok": OK, "Pending": Pending, "Timeout": Timeout, "BadIndex": BadIndex, "BadRange": BadRange, "Denied": Denied, "Cancelled": Cancelled,
		"Closed": Closed, "Stale": Stale, "Unreachable": Unreachable, "Failed": Failed, "BadHandle": BadHandle,
	} {
		all = append(all, fmt.Sprintf("u32(Status::%s) == %d", name, status))
	}
	return all
}

func TestTheHeaderHasTheSameLayout(t *testing.T) {
	compiler, err := exec.LookPath("clang-19")
	testutil.Need(t, "clang", err)
	compile := func(claims ...string) ([]byte, error) {
		command := exec.Command(compiler, "-x", "cuda", "--cuda-device-only", "-nocudainc", "-nocudalib", "-fsyntax-only", "-std=c++17",
			"-D__device__=__attribute__((device))", "-include", "__clang_cuda_builtin_vars.h", "-include", "../../../include/telpher_device.cuh", "-")
		command.Stdin = strings.NewReader("using namespace telpher; using namespace detail;\nstatic_assert(" + strings.Join(claims, ");\nstatic_assert(") + ");\n")
		return command.CombinedOutput()
	}
	if said, err := compile(claims()...); err != nil {
		t.Errorf("%v: %s", err, said)
	}
	if _, err := compile("sizeof(Slot) == 1"); err == nil {
		t.Error("the compiler accepts a false claim")
	}
}

func TestAHeaderOfAnotherVersionIsTurnedAway(t *testing.T) {
	const handle = 7<<addressBits | 0x1000
	for state, want := range map[uint32]Status{
		7<<16 | version<<8: OK, 7<<16 | version<<8 | uint32(Stale): Stale, 8<<16 | version<<8: Closed, 7<<16 | (version+1)<<8: BadHandle,
	} {
		if got := judge(handle, state); got != want {
			t.Errorf("state %#x: got status %d, want %d", state, got, want)
		}
	}
}
