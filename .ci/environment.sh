# What the installers of the engines share. It is sourced.

# start_environment DIR REQUIREMENTS ENGINE [OPTION...] makes DIR a Python environment with those packages, and sets
# python and packages. It ends the script if finish_environment has seen the same installation through.
start_environment() {
	local dir=$1 requirements=$2 engine=$3
	stamp_file=$dir/installed
	stamp="$engine $(cat "$0" "${BASH_SOURCE[0]}" "$requirements" | sha256sum)"
	if [[ -f $stamp_file && $(<"$stamp_file") == "$stamp" ]]; then
		exit 0
	fi
	if [[ -d $dir && ! -f $dir/pyvenv.cfg && -n $(ls -A "$dir") ]]; then
		echo "$dir holds something other than a Python environment" >&2
		exit 1
	fi
	python=$dir/bin/python
	python3 -m venv --clear "$dir"
	"$python" -m pip install --quiet uv==0.13.15
	# uv links files from its cache, so environments with the same PyTorch keep it once.
	"$python" -m uv pip install --quiet --system-certs --no-deps --requirement "$requirements" "$engine" "${@:4}"
	packages=$("$python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
}

finish_environment() {
	echo "$stamp" >"$stamp_file"
}
