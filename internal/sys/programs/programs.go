// Package programs finds the engines' programs on the host, and says how to install those that are absent.
package programs

import (
	"cmp"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// OwnDir returns the user's own directory for engines, in which `sandbox install` puts them. It returns "" for a user
// who has no home.
func OwnDir() string {
	data := os.Getenv("XDG_DATA_HOME")
	if !filepath.IsAbs(data) {
		home, err := os.UserHomeDir()
		if err != nil {
			return ""
		}
		data = filepath.Join(home, ".local", "share")
	}
	return filepath.Join(data, "sandbox", "bin")
}

// searchDirs returns where programs are looked for. [OwnDir] is first, so that it wins over an old package.
func searchDirs() []string {
	dirs := filepath.SplitList(os.Getenv("PATH"))
	// Under sudo HOME may be another user's, who must not choose what root runs.
	if own := OwnDir(); isOwn(own) {
		dirs = slices.Insert(dirs, 0, own)
	}
	return slices.DeleteFunc(dirs, func(dir string) bool { return !filepath.IsAbs(dir) })
}

// isOwn reports whether dir exists, and it and each directory above it belong to this process's user or to root. A link
// on the way counts by its own owner.
func isOwn(dir string) bool {
	for {
		info, err := os.Lstat(dir)
		if err != nil {
			return false
		}
		if uid, _ := fileops.Owner(info); uid != os.Geteuid() && uid != 0 {
			return false
		}
		if dir == filepath.Dir(dir) {
			return true
		}
		dir = filepath.Dir(dir)
	}
}

// Find returns the path, without symbolic links, of the first program that one of the patterns matches. A pattern with
// a directory is a path, and is taken as it is. Any other is for [NewestFirst], in [OwnDir] and each directory of PATH.
func Find(patterns ...string) (path string, found bool) {
	var candidates []string
	for _, pattern := range patterns {
		if filepath.Base(pattern) != pattern {
			candidates = append(candidates, pattern)
			continue
		}
		for _, dir := range searchDirs() {
			candidates = append(candidates, NewestFirst(dir, pattern)...)
		}
	}
	for _, candidate := range candidates {
		if _, err := exec.LookPath(candidate); err == nil {
			path, err := hostfs.Resolve(candidate)
			return path, err == nil
		}
	}
	return "", false
}

// NewestFirst returns the paths in dir whose names match a pattern, from the highest version in a name to the lowest.
func NewestFirst(dir, pattern string) []string {
	names, _ := fs.Glob(os.DirFS(dir), pattern) // a malformed pattern matches nothing
	slices.SortStableFunc(names, func(a, b string) int { return slices.Compare(numbersIn(b), numbersIn(a)) })
	for i, name := range names {
		names[i] = filepath.Join(dir, name)
	}
	return names
}

var number = regexp.MustCompile(`\d+`)

// numbersIn returns the numbers in a name, such as 6, 1 and 155 for "vmlinux-6.1.155".
func numbersIn(name string) (numbers []int) {
	for _, digits := range number.FindAllString(name, -1) {
		n, _ := strconv.Atoi(digits) // too many digits give the highest number
		numbers = append(numbers, n)
	}
	return numbers
}

// installCommands has the command that installs a package, by a distribution's id in os-release.
var installCommands = map[string]string{
	"debian": "apt install", "ubuntu": "apt install", "fedora": "dnf install", "rhel": "dnf install",
	"arch": "pacman -S", "alpine": "apk add", "suse": "zypper install",
}

// InstallRemedy says how to install a package on this distribution.
func InstallRemedy(name string) string {
	release, _ := os.ReadFile("/etc/os-release") // without it, the remedy has no command
	return installRemedy(string(release), name)
}

// installRemedy is InstallRemedy, given the text of os-release.
func installRemedy(release, name string) string {
	var command string
	for line := range strings.Lines(release) {
		key, value, _ := strings.Cut(strings.TrimSpace(line), "=")
		if key != "ID" && key != "ID_LIKE" {
			continue
		}
		for id := range strings.FieldsSeq(strings.Trim(value, `"'`)) {
			command = cmp.Or(command, installCommands[id])
		}
	}
	switch {
	case command == "":
		return "install the package " + name
	case os.Geteuid() != 0:
		command = "sudo " + command
	}
	return "run `" + command + " " + name + "`"
}
