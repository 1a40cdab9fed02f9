//go:build linux

package container

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// profileFormat is the AppArmor profile for the agent, given the profile's name and a pattern of the agent's paths.
const profileFormat = `# Lets sandbox-agent use user namespaces on a host that restricts them. It confines nothing.
abi <abi/4.0>,

profile %s "%s" flags=(unconfined) {
  userns,
}
`

// isDeniedByAppArmor reports whether AppArmor is the likely cause of a trial's failure, and a profile would help.
func isDeniedByAppArmor(err error) bool {
	text := err.Error()
	isDenial := strings.Contains(text, unix.EACCES.Error()) || strings.Contains(text, unix.EPERM.Error())
	if !isDenial || !supervisor.HasAppArmor() {
		return false
	}
	for _, mark := range []string{"/.dockerenv", "/run/.containerenv", "/run/secrets/kubernetes.io"} {
		if _, err := os.Stat(mark); err == nil {
			return false // a container cannot load a profile
		}
	}
	// What cannot be read counts as absent.
	isRestricted, _ := os.ReadFile("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
	ownProfile, _ := os.ReadFile("/proc/self/attr/apparmor/current")
	return bytes.HasPrefix(isRestricted, []byte("1")) || bytes.Contains(ownProfile, []byte("(enforce)"))
}

// appArmorProfile returns the name and the text of the profile for the agent at a path. The profile of an agent in the
// cache covers later builds too.
func appArmorProfile(agent, cacheDir string) (name, text string) {
	pattern := escapeForAppArmor(agent)
	if hostfs.Contains(cacheDir, agent) {
		pattern = escapeForAppArmor(filepath.Dir(agent)) + "/*"
	}
	name = fmt.Sprintf("sandbox-agent-%.4x", sha256.Sum256([]byte(pattern)))
	return name, fmt.Sprintf(profileFormat, name, pattern)
}

// escapeForAppArmor returns the pattern that matches only path.
func escapeForAppArmor(path string) string {
	var pattern strings.Builder
	for _, b := range []byte(path) {
		if b < ' ' || strings.IndexByte(`"\*?[]{}^@,#`, b) >= 0 {
			fmt.Fprintf(&pattern, `\x%02x`, b)
		} else {
			pattern.WriteByte(b)
		}
	}
	return pattern.String()
}

// appArmorRemedy writes the agent's profile to the cache, and returns the command that installs it.
func appArmorRemedy(agent, cacheDir string) string {
	name, text := appArmorProfile(agent, cacheDir)
	written := filepath.Join(cacheDir, name+".apparmor")
	if err := hostfs.WriteFile(written, []byte(text)); err != nil {
		return fmt.Sprintf("load an AppArmor profile that allows userns to %s", agent)
	}
	installed := "/etc/apparmor.d/" + name
	quoted := "'" + strings.ReplaceAll(written, "'", `'\''`) + "'"
	return fmt.Sprintf("run `sudo install -m 644 %s %s && sudo apparmor_parser -r %[2]s`", quoted, installed)
}
