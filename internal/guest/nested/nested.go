//go:build linux

// Package nested prepares a guest for a container engine from its image, such as dockerd, so that the engine needs no
// options. All that it adds is mounts, settings of the kernel, variables, and files in /dev, so none of it is in a
// snapshot of files.
//
// It enforces nothing. Containers are under the egress policy because the guest has no other way out, and under the
// limits that the host holds.
package nested

import (
	"fmt"
	"os"
	"path"

	"github.com/sandbox/sandbox/internal/proto/stub"
)

const (
	dir = "/dev/.sandbox-containers"
	// binDir comes first on each command's PATH.
	binDir = dir + "/bin"
	// runDir is for Podman's state that must not outlast the guest's kernel. The guest's /run is on its disk.
	runDir = dir + "/run"
	// podmanConfigFile has podmanConfig, and storageConfigFile has storageConfig.
	podmanConfigFile, storageConfigFile = dir + "/containers.conf", dir + "/storage.conf"
)

// podmanConfig does without systemd and nftables, and starts containers through [RunRuntime]. They share the guest's
// network, since gVisor refuses the requests with which Podman makes a bridge.
const podmanConfig = `[containers]
netns = "host"
default_sysctls = []

[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
tmp_dir = "` + runDir + `/libpod"
runtime = "` + RuntimeName + `"

[engine.runtimes]
` + RuntimeName + ` = ["` + binDir + "/" + RuntimeName + `"]

[network]
firewall_driver = "iptables"
`

// storageDriver keeps each layer as a whole copy. The guest's root is an overlay, which cannot hold another's upper
// layer. On gVisor dockerd's own check misses that, and its containers then could not delete a file.
const storageDriver = "vfs"

// storageConfig is Podman's usual one, but for the driver.
const storageConfig = `[storage]
driver = "` + storageDriver + `"
graphroot = "/var/lib/containers/storage"
runroot = "` + runDir + `/storage"
`

// variables are defaults for each command.
var variables = map[string]string{
	"DOCKER_DRIVER":                   storageDriver,
	"CONTAINERS_STORAGE_CONF":         storageConfigFile,
	"PODMAN_IGNORE_CGROUPSV1_WARNING": "1",
	"CONTAINERS_CONF_OVERRIDE":        podmanConfigFile,
}

// Prepare sets up all but the cgroups. It must run before any command has.
func Prepare() error {
	for _, name := range []string{binDir, stub.TrustDir} {
		if err := os.MkdirAll(name, 0o755); err != nil {
			return err
		}
	}
	for name, text := range map[string]string{podmanConfigFile: podmanConfig, storageConfigFile: storageConfig} {
		if err := os.WriteFile(name, []byte(text), 0o644); err != nil {
			return err
		}
	}
	if err := os.Symlink(stub.Agent, path.Join(binDir, RuntimeName)); err != nil {
		return err
	}
	if err := linkLegacyIptables(); err != nil {
		return err
	}
	if err := hideStaleState(); err != nil {
		return err
	}
	// The agent's network stack answers any source address, so forwarding alone gives a bridge its way out.
	if err := stub.SetSysctls(map[string]string{"net.ipv4.ip_forward": "1"}); err != nil {
		return fmt.Errorf("turn on forwarding: %w", err)
	}
	return nil
}

// linkLegacyIptables makes iptables mean the kind that works without nftables, which gVisor lacks. A search of PATH
// passes over a link that leads nowhere, so the links also suit an image that has no such programs, or gets them later.
func linkLegacyIptables() error {
	programs := "/usr/sbin/"
	if _, err := os.Stat("/sbin/iptables-legacy"); err == nil {
		programs = "/sbin/"
	}
	for _, family := range []string{"iptables", "ip6tables"} {
		for _, verb := range []string{"", "-save", "-restore"} {
			if err := os.Symlink(programs+family+"-legacy"+verb, path.Join(binDir, family+verb)); err != nil {
				return err
			}
		}
	}
	return nil
}

// AddVariables adds to a command's variables those that lead an engine to what Prepare has made.
func AddVariables(env map[string]string) {
	for name, value := range variables {
		if _, isSet := env[name]; !isSet {
			env[name] = value
		}
	}
	if env["PATH"] != "" {
		env["PATH"] = binDir + ":" + env["PATH"]
	}
}
