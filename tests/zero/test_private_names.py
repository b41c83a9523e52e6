"""What the package takes from DeepSpeed that DeepSpeed does not promise to keep, and that only zero/ takes it."""

import ast
import re
from pathlib import Path

import deepspeed
import pytest

from tests.support.pool import ROOT

NAMES = {
    "comm/torch.py": "build_shm_op all_gather_function",
    "utils/groups.py": "_WORLD_GROUP _EXPERT_PARALLEL_GROUP _EXPERT_DATA_PARALLEL_GROUP",
    "module_inject/layers.py": """ColumnParallel RowParallel ScatterToTensorParallelRegion
        GatherFromTensorParallelRegion""",
    "runtime/config.py": "_param_dict",
    "runtime/engine.py": """_config _is_gradient_accumulation_boundary _running_engine_step _unmanaged_backward_count
        enable_backward_allreduce has_moe_layers basic_optimizer torch_autocast_z0_gradscaler ds_optim_param
        _running_engine_backward allreduce_and_copy allreduce_bucket
        _backward_prologue _backward_prologue_per_tensor _destroyed ds_zero_placement_family autoep_expert
        ds_zero_partition_group_name _zero3_consolidated_16bit_state_dict _keeps_params_in_fp32 tput_timer""",
    "runtime/fp16/unfused_optimizer.py": "loss_scale_config _skip_invalid_grad_norm _global_grad_norm _update_scale",
    "runtime/fp16/loss_scaler.py": "cur_scale cur_iter last_overflow_iter cur_hysteresis",
    "runtime/swap_tensor/optimizer_utils.py": "_get_param_swap_info has_state_tensors",
    "runtime/zero/utils.py": "apply_to_tensors_only assert_lst_len_same_as_other_ranks get_lst_from_rank0",
    "runtime/zero/partition_parameters.py": """_convert_to_zero_parameters ds_id ds_tensor ds_shape ds_status
        ds_zero_partition_process_group
        ds_process_group nvme_swapper partition_numel remote_device _partition _all_gather ds_active_sub_modules
        ds_persist ds_secondary_tensor ds_zero_partition_rank ds_external_parameters zero3_linear_wrap src_rank
        _NoGatherHandle__param _NoGatherCoalescedHandle__params""",
    "runtime/zero/parameter_offload.py": """pre_sub_module_forward_function pre_sub_module_backward_function
        forward_hooks backward_hooks fwd_pre_hook partition_all_parameters get_param_coordinator FWD_MODULE_STACK
        post_sub_module_forward_function post_sub_module_backward_function ds_inflight_param_registry
        ZeROOrderedDict _DeepSpeedZeRoOffload__allgather_stream""",
    "runtime/zero/partitioned_param_coordinator.py": """_PartitionedParameterCoordinator__active_backward_submodules
        _PartitionedParameterCoordinator__all_gather_params_ release_sub_module get_all_parameters
        _PartitionedParameterCoordinator__params_to_release _PartitionedParameterCoordinator__submodule_order
        _PartitionedParameterCoordinator__max_reuse_dist_in_numel _clear_trace_structures""",
    "runtime/zero/stage_1_and_2.py": """_build_compact_grad_partition_buffer _get_compact_grad_partition_buffer
        _use_compact_grad_partition_buffer _hp_optimizer_states_linked _link_all_hp_params process_gradients
        _offload_partition_only_param_ids reduce_independent_p_g_buckets_and_remove_grads setup_buckets clip_grad
        overlapping_partition_gradients_reduce_epilogue allreduce_and_scatter round_robin_bit16_offsets
        single_partition_of_fp32_groups parallel_partitioned_bit16_groups real_dp_process_group params_in_partition
        all_grad_tensors reduce_gradients _get_cpu_offload_accumulator_slice has_overflow scaled_global_norm
        _publish_host_accumulated_grad _offload_accumulated_param_ids async_accumulate_grad_in_cpu_via_gpu
        async_inplace_copy_grad_to_fp32_buffer_from_gpu get_param_gradient_attribute master_weights_and_grads_dtype
        _finalize_cpu_offload_gradient_accumulation _wait_for_offload_copies check_grad_overflow reduce_ipg_grads
        set_norm_for_param_grad_in_gpu update_offload_overflow_tracker _record_bucket_producer reduction_stream
        ready_for_gradients _update_model_bit16_weights should_refresh_expected_hook_count use_grad_accum_attribute
        get_param_comm_dtype get_gradient_for_reduction""",
    "runtime/zero/stage3.py": """_DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition _leaf_module_hooks
        _offload_boundary_param_ids _optimizer_states_and_gradient_swap_in _swappable_optimizer_subgroup
        _reassign_or_swap_out_partitioned_parameters _writeback_swap_state reduce_ready_partitions_and_remove_grads
        reduce_scatter_coalesced fp32_partitioned_groups_flat sub_group_to_group_id grad_position leaf_parameters
        optimizer_swapper deepspeed_adam_offload partial_offload invalidate_secondary_tensor
        independent_gradient_partition_epilogue _DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads
        ipg_buckets count_used_parameters_in_backward _partition_dtypes _create_param_groups_fp16_flat_cpu_memory
        has_overflow _get_norm_groups _constant_buffered_norm2 _post_step reduce_and_partition_stream _update_scale
        params_in_nvme_and_cpu persistent_parameters _offload_grad_partitions_at_boundary
        grad_partitions_flat_buffers""",
}
LISTED = {name for names in NAMES.values() for name in names.split()}
OF_TORCH = {
    *("_C", "_flat_weights_names", "_forward_pre_hooks", "_get_backend", "_get_build_directory", "_parameters"),
    *("_timeout", "_version", "_will_engine_execute_node", "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"),
    *("_foreach_supported_types", "_forward_hooks", "_make_subclass", "_nn", "_is_torch_function_enabled"),
    *("_autograd", "_current_graph_task_id", "_get_sequence_nr", "_is_checkpoint_valid", "_sequence_nr"),
    *("_top_saved_tensors_default_hooks", "_foreach_add_", "_foreach_copy_"),
}
SOURCES = {path.relative_to(ROOT / "fastnlp_ds"): path.read_text() for path in ROOT.glob("fastnlp_ds/**/*.py")}


def attributes_of_others(source):
    nodes = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute))
    return {node.attr for node in nodes if ast.unparse(node.value) not in ("self", "super()")}


@pytest.mark.parametrize("file", NAMES)
def test_deepspeed_still_has_them(file):
    words = set(re.findall(r"\w+", (Path(deepspeed.__file__).parent / file).read_text()))
    missing = [name for name in NAMES[file].split() if re.sub(r"^_[A-Z]\w*?(?=__)", "", name) not in words]
    assert not missing, f"DeepSpeed {deepspeed.__version__} has no {missing} in {file}. Adapt fastnlp_ds/zero."


def test_the_list_has_every_underscored_name():
    used = {
        name for path, source in SOURCES.items() if path.parts[0] == "zero" for name in attributes_of_others(source)
    }
    assert {name for name in used if re.fullmatch(r"_\w*[^_]", name)} - OF_TORCH - LISTED == set()


def test_other_packages_use_none_and_do_not_compare_stages():
    """config/ writes the stages' configs and counts their memory, before any engine exists."""
    for path, source in SOURCES.items():
        assert path.parts[0] == "zero" or not attributes_of_others(source) & LISTED - {"clip_grad"}, (
            path
        )  # torch has one
        comparisons = [ast.unparse(node) for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Compare)]
        by_stage = [text for text in comparisons if re.search(r"stage\b.*\d", text)]
        assert path.parts[0] in ("zero", "config") or not by_stage, (path, by_stage)
