-- Whole nodes by constraint, with no partition and no memory request.
local function refuse(reason)
    slurm.log_user(reason)
    return slurm.ERROR
end

function slurm_job_submit(job)
    if job.partition ~= nil then return refuse("do not name a partition") end
    if job.features == nil then return refuse("give a constraint") end
    if job.shared ~= 0 then return refuse("use --exclusive") end
    if job.min_mem_per_node ~= nil or job.min_mem_per_cpu ~= nil then return refuse("do not ask for memory") end
    job.partition = job.features
    return slurm.SUCCESS
end

function slurm_job_modify()
    return slurm.SUCCESS
end
