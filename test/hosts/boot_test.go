//go:build sandbox_hosts && linux

package hosts

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

var inside = flag.String("inside", "", "which tests to run in the first boot")

// bootVariable is set in the emulated host, to the number of its boot.
const bootVariable = "SANDBOX_TEST_BOOT"

// TestOnARealSystemd installs the product in a Debian, as docs/hosts.md says, and boots that twice.
func TestOnARealSystemd(t *testing.T) {
	testenv.NeedRoot(t)
	root, disk := testenv.TempDir(t), filepath.Join(t.TempDir(), "disk")
	self, err := os.Executable()
	require.NoError(t, err)
	script := `cp -a "$1/." "$2"; mkdir -p "$2/etc/sysusers.d"; cd "$2/usr/local/bin"; cp -rL "$3" "$4" "$5" "${5%/*}/gvisor-bin" .; cp "$6" hosts.test
		cp "$7/systemd/sandbox.service" "$2/etc/systemd/system/"; cp "$7/systemd/sandbox.sysusers" "$2/etc/sysusers.d/sandbox.conf"
		chmod 755 "$2"; mkfs.ext4 -q -d "$2" "$8" 16G`
	deploy, err := filepath.Abs("../../deploy")
	require.NoError(t, err)
	said, err := exec.CommandContext(t.Context(), "sh", "-ec", script, "-", testenv.Image(t, "systemd"), root,
		testenv.Tool(t, "sandbox"), testenv.Tool(t, "sandbox-agent"), testenv.Tool(t, "runsc"), self, deploy, disk).CombinedOutput()
	require.NoError(t, err, "%s", said)

	for boot, tests := range []string{cmp.Or(*inside, "TestFirstBoot"), "TestSecondBoot"} {
		cmd := exec.CommandContext(t.Context(), "../../scripts/in-vm", "/usr/bin/env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin",
			"hosts.test", "-test.v", "-test.timeout=25m", "-test.run", tests)
		cmd.Env = append(os.Environ(), "IN_VM_SYSTEMD=1", "IN_VM_NO_KVM=1", "IN_VM_DISK="+disk, fmt.Sprint(bootVariable, "=", boot+1))
		cmd.Stdout, cmd.Stderr = t.Output(), t.Output()
		require.NoError(t, cmd.Run())
		if *inside != "" {
			return
		}
	}
}

func TestMain(m *testing.M) {
	flag.Parse()
	if os.Getenv(bootVariable) == "" { // the other tests change the host that they run on
		_ = flag.Set("test.run", "TestOnARealSystemd")
	}
	os.Exit(m.Run())
}

// try runs a shell script as root, and returns all that it prints.
func try(t *testing.T, script string) (string, error) {
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Minute)
	defer cancel()
	said, err := exec.CommandContext(ctx, "sh", "-ec", script).CombinedOutput()
	return strings.TrimSpace(string(said)), err
}

func sh(t *testing.T, script string) string {
	t.Helper()
	said, err := try(t, script)
	require.NoError(t, err, "%s\n%s", script, said)
	return said
}

func quote(text string) string { return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'" }

// loggedIn returns the script that runs another in a login session of an ordinary user.
func loggedIn(script string) string { return "su --login user -c " + quote("set -e; "+script) }
