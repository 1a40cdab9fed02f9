//go:build sandbox_tools && linux

package tools

import (
	"encoding/json"
	"encoding/xml"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
)

var modules = strings.Fields(`test_multiprocessing_fork test_multiprocessing_spawn test_asyncio test_subprocess test_signal
	test_socket test_os test_posix test_shutil test_pty test_select test_selectors test_poll test_epoll test_mmap test_fcntl
	test_resource test_tempfile`)

// explained has the tests that pass under Podman and not here, by a part of their names. Each needs a feature that the
// engine does not declare or, with none, something that would weaken the boundary.
var explained = map[string]provider.Feature{
	// These give a file to the id 2^31, and a guest's user namespace has 65,536 ids.
	"PosixTester.test_chown": "", "PosixTester.test_fchown": "", "PosixTester.test_lchown": "",
	// These need more than the one id that runc has without root.
	"ChownFileTests.test_chown_with_root": provider.Users, "PosixGroupsTester.": provider.Users,
	// gVisor's overlay lists a directory with another inode number than stat gives. Podman's /tmp is a tmpfs, and ours is saved.
	// So does Linux's, when it is mounted without root.
	"TestScandir.test_attributes": provider.LinuxKernel, "test_os.TestScandir.test_attributes": provider.ExactLayers,
}

// A runner runs a shell script in a new container of the tools' image, and returns its output.
type runner func(t *testing.T, script string) string

func (e engine) runner(t *testing.T, script string) string {
	sb, err := e.Create(t.Context(), e.spec)
	require.NoError(t, err)
	defer func() { assert.NoError(t, sb.Close()) }()
	cmd := sandbox.Cmd{Args: []string{"sh", "-c", script}, Dir: "/tmp", Timeout: 30 * time.Minute, MaxCapture: 64 << 20}
	result, err := sb.Exec(t.Context(), cmd)
	require.NoError(t, err)
	require.Zero(t, result.ExitCode, "%s", result.Stderr)
	return string(result.Stdout)
}

// podman returns a runner that uses Podman's defaults on the same runtime, but has no network, as ours has none.
func podman(engine string) runner {
	return func(t *testing.T, script string) string {
		state := testenv.TempDir(t)
		runtime := []string{"--runtime", testenv.Tool(t, "runc")}
		if engine == "gvisor" {
			runtime = []string{
				"--runtime", testenv.Tool(t, "runsc"), "--runtime-flag", "network=none", "--runtime-flag", "ignore-cgroups",
				"--runtime-flag", "root=" + state + "/runsc",
			}
		}
		// Podman leaves mounts in its storage, and those end with this namespace.
		args := slices.Concat([]string{
			"--mount", testenv.Tool(t, "podman"), "--root", state + "/root", "--runroot", state + "/run", "--tmpdir", state + "/tmp",
			"--cgroup-manager", "cgroupfs", "--events-backend", "none",
		}, runtime, []string{
			"run", "--rm", "--network", "none", "--ulimit", "nofile=16384:16384", "--ulimit", "nproc=4096:4096",
			"--workdir", "/tmp", "--rootfs", testenv.Image(t, "tools") + ":O", "sh", "-c", script,
		})
		cmd := exec.CommandContext(t.Context(), "unshare", args...)
		var stderr strings.Builder
		cmd.Stderr = &stderr
		output, err := cmd.Output()
		require.NoError(t, err, &stderr)
		return string(output)
	}
}

// regrtest runs some of CPython's tests. It returns whether each passed, by name, and leaves out those that were skipped.
func regrtest(t *testing.T, run runner, args ...string) (passed map[string]bool, reasons map[string]string) {
	output := run(t, "python3 -m test -j 6 --timeout 900 --junit-xml report.xml "+strings.Join(args, " ")+" >&2; cat report.xml")
	var report struct {
		Cases []struct {
			Name    string   `xml:"name,attr"`
			Skipped []string `xml:"skipped"`
			Failure []string `xml:"failure"`
			Error   []string `xml:"error"`
		} `xml:"testsuite>testcase"`
	}
	require.NoError(t, xml.Unmarshal([]byte(strings.Map(withoutControls, output)), &report))
	passed, reasons = map[string]bool{}, map[string]string{}
	for _, c := range report.Cases {
		name, _, _ := strings.Cut(c.Name, " ") // which drops a subtest's parameters
		if faults := slices.Concat(c.Failure, c.Error); len(faults) > 0 {
			passed[name], reasons[name] = false, faults[0]
		} else if _, isKnown := passed[name]; !isKnown && len(c.Skipped) == 0 {
			passed[name] = true
		}
	}
	return passed, reasons
}

// withoutControls drops the characters that CPython writes in its report, and XML forbids.
func withoutControls(r rune) rune {
	if r < ' ' && r != '\n' {
		return -1
	}
	return r
}

// only returns the arguments of regrtest that pick the named tests.
func only(names []string) (args []string) {
	for _, name := range names {
		args = append(args, "-m", "'"+name+"'")
	}
	return append(args, modules...)
}

// failures returns the tests that fail on an engine twice: among all the others, and then by themselves.
func failures(t *testing.T, e engine) map[string]string {
	passed, reasons := regrtest(t, e.runner, modules...)
	for _, module := range modules {
		name := strings.TrimPrefix(strings.TrimSuffix(strings.TrimSuffix(module, "_fork"), "_spawn"), "test_")
		ran := false
		for test := range passed {
			ran = ran || strings.Contains(test, name)
		}
		assert.True(t, ran, "%s gave no result", module)
	}
	t.Logf("%d tests ran, and %d failed at first", len(passed), len(reasons))
	if len(reasons) == 0 {
		return nil
	}
	var names []string
	for name := range reasons {
		names = append(names, name)
	}
	_, reasons = regrtest(t, e.runner, only(names)...)
	return reasons
}

// assertExplained fails for each failure that is neither the engine's, as one of theirs is, nor explained.
func assertExplained(t *testing.T, e engine, ours map[string]string, theirs []string) {
	for name, reason := range ours {
		isExplained := slices.Contains(theirs, name)
		for part, feature := range explained {
			isExplained = isExplained || strings.Contains(name, part) && !e.caps.Has(feature)
		}
		assert.True(t, isExplained, "%s passes under Podman, and not here:\n%s", name, reason)
	}
}

const enginesFaults = "engines-faults.json"

func TestCPython(t *testing.T) {
	notUnderPodman := map[string][]string{}
	if os.Geteuid() == 0 {
		onEachEngine(t, func(t *testing.T, e engine) {
			ours := failures(t, e)
			var names []string
			for name := range ours {
				names = append(names, name)
			}
			if len(names) > 0 {
				passed, _ := regrtest(t, podman(e.name), only(names)...)
				names = slices.DeleteFunc(names, func(name string) bool { return passed[name] })
			}
			slices.Sort(names)
			t.Logf("%d fail here; these do not pass under Podman either: %q", len(ours), names)
			notUnderPodman[e.name] = names
			assertExplained(t, e, ours, names)
		})
	}

	faults := filepath.Join(t.TempDir(), enginesFaults)
	data, err := json.Marshal(notUnderPodman)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(faults, data, 0o644))
	t.Run("WithoutRoot", func(t *testing.T) {
		withoutRoot(t, func(t *testing.T) {
			data, err := os.ReadFile(besideTest(t, enginesFaults))
			require.NoError(t, err)
			require.NoError(t, json.Unmarshal(data, &notUnderPodman))
			onEachEngine(t, func(t *testing.T, e engine) { assertExplained(t, e, failures(t, e), notUnderPodman[e.name]) })
		}, faults)
	})
}
